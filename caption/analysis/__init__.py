"""What is made of a model's captions and maps: attention correctness, rows to analyse, and groups of seeds."""
