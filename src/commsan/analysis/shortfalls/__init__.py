"""What a dry run guessed or lacked, so that none of it is taken for the job's fault."""
