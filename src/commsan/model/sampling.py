"""How often a rank's stack is sampled. The recorder imports this inside the job."""

SAMPLE_PERIOD_S = 0.25
