"""Eight more benchmarks, with eval.py's flags, answering and evaluation folder.

    python -m extras.benchmarks NAME --data DIR [--images DIR] --model M [--adapter RUN] --out DIR    # or torchrun
    python -m extras.benchmarks NAME --data DIR --answers FILE --out DIR

--data is the benchmark's own download; docs/benchmarks.md says what that is. mmhal and llava-bench need a judge, and
nothing is sent anywhere unless --judge-url names one.
"""
