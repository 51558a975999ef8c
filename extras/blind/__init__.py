"""The blind-VQA study: what a model answers without the image, and aligning that with what people answer.

    python -m extras.blind people --vqav2 DIR --sheet answers.csv --out study/people
    python -m extras.blind answer --vqav2 DIR --people study/people --images val2014 --model M --out study/base
    python -m extras.blind align  --vqav2 DIR --people study/people --model M --objective js --out runs/js
    python -m extras.blind report --vqav2 DIR --people study/people --runs study/base --out study/report

Equation, table and figure numbers in this package are those of 'Aligning "Hallucinations": Benchmarking LLMs and VLMs
with Humans on Blind Visual Question Answering', not DA-DPO's. docs/blind.md is the manual.
"""
