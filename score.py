"""Score preference pairs with CLIP (Eqs. 4-5) and with a VLM (Eqs. 7-9).

    python score.py --data pairs.jsonl --images DIR --model M --out scored.jsonl

Each scorer rates the chosen and the rejected response. The larger its gap between the two, the
easier the pair. The scored file keeps the raw gaps, and train.py turns them into beta_hat.
It also runs under torchrun. Run the same command again to resume.

Shapes: N pairs in the file, B pairs and I images in a batch, L tokens in a response, V vocabulary,
D the width of CLIP's embeddings. A batch's S = 2 B responses come as chosen, rejected, chosen,
rejected and so on, so `.view(-1, 2)` sets the two of each pair side by side.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
lazy from open_clip import CLIP

import dadpo
from vlmkit import cli, models, next_steps, pairs, ranks, scoring, shared_row
from vlmkit.clip import load_clip


def clip_cosines(clip: CLIP, pixels: Tensor, tokens: Tensor, image_of: Tensor) -> Tensor:
    """Eq. 4: the cosine (S,) between each response and its image.

    pixels: (I, 3, H, W). image_of: (S,) which image each response is about.
    tokens: (S, 77), only the start of a longer response, as in Section 5.1.
    """
    device = next(clip.parameters()).device
    # Equal texts are embedded once, so that they tie exactly.
    distinct_tokens, text_of = tokens.unique(dim=0, return_inverse=True)
    # A GPU uses float16: bfloat16's rounding is as large as the gap between two close responses.
    with torch.autocast("cuda", torch.float16, enabled=device.type == "cuda"):
        images = clip.encode_image(pixels.to(device))  # (I, D)
        texts = clip.encode_text(distinct_tokens.to(device))  # (distinct texts, D)
    return F.cosine_similarity(images.float()[image_of], texts.float()[text_of])


def response_logprobs(model: shared_row.Model, batch: shared_row.Batch) -> Tensor:
    """Eqs. 7-8: the log-prob (S,) of each response, summed over its tokens.

    For one response of L tokens, in a sequence [image, question, response], plain code would be

        logits = model(sequence).logits[-L - 1 : -1]  # (L, V): each position predicts the next
        logp = logits.log_softmax(dim=-1)[range(L), response].sum()

    The equations leave the question out, but Section 5.1 conditions on it, and so do we. We also
    count the end-of-turn token as part of the response.

    The call below gives the same numbers at about half the cost. It packs all the questions and
    responses about an image into one sequence, [image, question | response 1 | response 2], so the
    image is processed once. An attention mask hides the responses from each other, and each one's
    positions go on from its question's end. The result is unpacked again, response by response.
    """
    logp_of_tokens = shared_row.token_logprobs(model, batch)  # (S, L), 0 past a response's end
    return logp_of_tokens.sum(dim=1)


@torch.no_grad()
def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    device = ranks.init()

    scoring.check_out(args.out, args.data, args.overwrite)
    pair_file = pairs.read_pair_file(args.data, args.images, args.skip_bad_rows)

    # The two scorers, both frozen. The defaults are the paper's: CLIP ViT-L/14 and LLaVA-1.5-7B.
    # Loading the VLM checks on one photo that a shared row and plain passes agree.
    clip = load_clip(args.clip, args.clip_pretrained, device)
    photos = [pair.image for pair in pair_file.pairs]
    vlm = models.load_vlm(cli.model_choice(args), device, photos)
    if args.compile:
        models.compile_layers(vlm.model)

    # Scores go into a journal on disk as they come, so a rerun gets only the pairs that are left.
    work = scoring.Work(args.out, args.overwrite, pair_file, vlm, clip)
    with scoring.begin(work, args.micro_batch_size) as journal:
        for batch in scoring.each_batch(work, journal, args.workers):
            cosine = clip_cosines(clip.model, batch.pixels, batch.clip_tokens, batch.image_of)
            clip_chosen, clip_rejected = cosine.view(-1, 2).double().unbind(dim=1)  # (B,)  Eq. 4
            clip_gap = clip_chosen - clip_rejected  # Eq. 5

            logp = response_logprobs(vlm.model, batch.for_vlm)
            logp_chosen, logp_rejected = logp.view(-1, 2).double().unbind(dim=1)  # (B,)  Eqs. 7-8
            mllm_gap = logp_chosen - logp_rejected  # Eq. 9; the paper calls a VLM an MLLM

            # The log-probs are kept too: if this model is trained, they are its reference's.
            scores = {
                "clip_chosen": clip_chosen,
                "clip_rejected": clip_rejected,
                "clip_gap": clip_gap,
                "logp_chosen": logp_chosen,
                "logp_rejected": logp_rejected,
                "mllm_gap": mllm_gap,
            }
            scoring.record(journal, batch, scores)
        scored_pairs = scoring.write_scored_file(work, journal, args.skip_bad_rows)

    if ranks.rank() == 0:
        print_difficulty(scored_pairs)
        scoring.print_outcome(work, journal, scored_pairs)
        print(f"next: {next_steps.train(args.out, scored_pairs, vlm.choice)}")


def print_difficulty(scored_pairs: list[dict]) -> None:
    """A preview of what train.py will make of the gaps."""
    by_pair = [[pair["clip_gap"], pair["mllm_gap"]] for pair in scored_pairs]
    gaps = torch.tensor(by_pair, dtype=torch.float64).T  # (2, N)
    accuracy = dadpo.scorer_accuracy(gaps)  # (2,)
    print(f"{len(scored_pairs)} pairs")
    print(f"accuracy        CLIP {accuracy[0]:.4f}  VLM {accuracy[1]:.4f}")

    if any("beta_hat" in pair for pair in scored_pairs):
        print("beta_hat        the file's own column, so train.py will not use the gaps")
    elif not accuracy.any():
        print("No scorer prefers any chosen response. Are chosen and rejected swapped?")
    else:
        weights = dadpo.voting_weights(accuracy)  # (2,)
        beta_hat = dadpo.difficulty_weights(gaps)  # (N,)  Eqs. 6, 10, 11
        levels = torch.linspace(0, 1, 5, dtype=torch.float64)
        lowest, low, median, high, highest = beta_hat.quantile(levels)
        quartiles = f"quartiles {low:.3f} {median:.3f} {high:.3f}"
        print(f"fusion weights  CLIP {weights[0]:.3f}  VLM {weights[1]:.3f}")
        print(f"beta_hat        min {lowest:.3f}  {quartiles}  max {highest:.3f}")


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="JSON Lines of image, prompt, chosen, rejected")
    add("--out", type=Path, default="scored.jsonl", help="the scored file")
    add("--clip", default="ViT-L-14-336-quickgelu", help="an open_clip model")
    add("--clip-pretrained", default="openai", help="its weights: a tag or a file")
    add("--compile", action="store_true", help="torch.compile the language model's layers")
    add("--skip-bad-rows", action="store_true", help="go on without them, and list them in a file")
    cli.add_model_flags(parser, micro_batch_size=8)

    args = parser.parse_args(argv)
    if ":" in args.clip and args.clip_pretrained != "openai":
        parser.error(f"--clip {args.clip} brings its own weights, so leave out --clip-pretrained")
    return args


if __name__ == "__main__":
    cli.run(main)
