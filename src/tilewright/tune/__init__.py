"""The autotuner, which finds the fastest choices for a call by running candidates on copies of its data.

Start at `tuner.py`. `search.py` picks the candidates, `bench.py` traces, checks and times each, `sandbox.py` holds the
copies, and `compare.py` compares outputs.
"""
