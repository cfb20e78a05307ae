"""What a dry run loads into the job, in place of GPUs. `run` never loads it.

Like the recorder, it is imported by its path and under a private name, so it uses relative imports
and none of commsan's dependencies. It makes no findings: the recorder sees the job as under `run`.
"""
