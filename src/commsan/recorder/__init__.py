"""All that is loaded into the job.

It imports the standard library, torch, and those of our modules that need nothing more. It imports
them relatively, since in the job this package has another name.
"""
