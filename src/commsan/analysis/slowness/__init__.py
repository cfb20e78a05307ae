"""Why a job is slow, and what it would gain without each cause."""
