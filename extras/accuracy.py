"""Each scorer's accuracy by a column of a scored file (Table 9).

    python -m extras.accuracy --data scored.jsonl --by rejected_type

`--by image` groups by the images' folder, which in BPO tells captions from Text VQA.
"""

import argparse
import os
from collections import defaultdict

import dadpo
import score
from extras.ablate import GAPS, Records, columns


def read_column(records: Records, by: str) -> list:
    if not any(by in row for _, row in records):
        raise score.InputError(f"{records[0][0]} and on: no column '{by}' among {', '.join(records[0][1])[:400]}")
    score.refuse_rows([f"{where}: no column '{by}'" for where, row in records if by not in row])
    return [os.path.dirname(str(row[by])) or "." if by == "image" else row[by] for _, row in records]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True, help="a scored file")
    parser.add_argument("--by", required=True, help="a column of it")
    args = parser.parse_args(argv)
    records, groups = list(score.read_records(args.data)), defaultdict(list)
    if not records:
        raise score.InputError(f"{args.data}: no pairs")
    for i, value in enumerate(read_column(records, args.by)):
        groups[str(value)].append(i)
    gaps = columns(records, *GAPS.values())  # (2, N)
    print(f"{args.by:32}   pairs    CLIP     VLM")
    for name, rows in [*sorted(groups.items()), ("overall", list(range(len(records))))]:
        print("{:32}{:8}{:8.4f}{:8.4f}".format(name, len(rows), *dadpo.scorer_accuracy(gaps[:, rows])))


if __name__ == "__main__":
    score.run(main)
