"""`minipaged verify`: the first promise, checked on the user's own model."""

import dataclasses
import gc
from typing import TYPE_CHECKING, Annotated, Any

import typer

from minipaged.cli.options import MODEL_HELP, engine_flags
from minipaged.cli.speculation import open_description
from minipaged.config import DEFAULT_MODEL, EngineConfig
from minipaged.outputs import RequestOutput
from minipaged.sampling.params import SamplingParams, with_implied_settings

if TYPE_CHECKING:
    from minipaged.api.llm import LLM

PROMPTS = [
    "The capital of France is",
    "Virtual memory lets an operating system give every process its own address space. It works by",
    "def fibonacci(n):",
    "夏目漱石の代表作は",
]


@engine_flags("seed")
def verify(
    model: Annotated[str, typer.Argument(help=MODEL_HELP)] = DEFAULT_MODEL,
    prompt: Annotated[list[str] | None, typer.Option(help="Your own; may be repeated.")] = None,
    max_tokens: Annotated[int, typer.Option(help="New tokens to compare for each prompt.")] = 32,
    *,
    engine: dict[str, Any],
) -> None:
    """Check that a model gives Hugging Face's greedy tokens. Exits with 1 if it does not.

    With --dtype, --kv-cache-dtype or --quantization, report the distance from float32 instead.
    So too for a quantised GGUF file, unless you give --dtype float32.
    """
    SamplingParams(max_tokens=max_tokens)  # a bad flag should not cost a model load
    from minipaged.api.llm import LLM

    pretrained = open_description(model, engine)
    is_quantized = bool(pretrained.quantized.weights)
    llm = LLM(pretrained, **{"dtype": "auto" if is_quantized else "float32"} | engine)
    if is_quantized:
        print("Hugging Face's model gets the exact values of the file's quantised weights.")
    if not llm.engine.runner.backend.is_exact:
        report_distance(llm, prompt or PROMPTS, max_tokens, model, engine.get("revision"))
        if is_quantized and engine.get("dtype") != "float32":
            print("To compare tokens instead, pass --dtype float32.")
        return
    # Both sides apply the generation config's penalties and bans, each as it reads them.
    defaults = llm.get_default_sampling_params()
    settings = {"temperature": 0, "max_tokens": max_tokens, "stop": None}
    params = dataclasses.replace(defaults, **with_implied_settings(defaults, settings))
    results = llm.generate(prompt or PROMPTS, params, use_tqdm=False)
    check_parity(llm, results, model, engine, list_matches=True, with_defaults=True)


def report_distance(
    llm: "LLM", prompts: list[str], max_tokens: int, model: str, revision: str | None
) -> None:
    from minipaged.distance import Answer, LogitsRecorder, measure_distance

    recorders = [LogitsRecorder() for _ in prompts]
    params = [
        SamplingParams(temperature=0, max_tokens=max_tokens, logits_processors=[recorder])
        for recorder in recorders
    ]
    results = llm.generate(prompts, params, use_tqdm=False)
    answers = [
        Answer(result.prompt_token_ids, list(result.outputs[0].token_ids), logits)
        for result, logits in zip(results, recorders, strict=True)
    ]
    distance = measure_distance(_swap_for_reference(llm, model, revision), answers)
    print(f"Against Hugging Face in float32, over {distance.positions:,} positions:")
    print(f"  mean KL divergence  {distance.mean_kl:.1e}")
    print(f"  same best token     {distance.same_best:.1%}")


def check_parity(
    llm: "LLM",
    results: list[RequestOutput],
    model: str,
    engine: dict[str, Any],
    list_matches: bool,
    with_defaults: bool = False,
) -> None:
    """Print the verdict. Closes `llm`."""
    from minipaged.loading.generation_config import CHANGE_LOGITS, with_settings
    from minipaged.parity import first_difference, reference_greedy
    from minipaged.text.token_texts import token_text

    def describe(token_id: int | None) -> str:
        if token_id is None:
            return "nothing"
        return f"{token_text(llm.get_tokenizer(), token_id)!r} (id {token_id})"

    config = EngineConfig(**engine)
    reference = _swap_for_reference(llm, model, config.revision)
    generation = with_settings(reference.generation_config, config.override_generation_config)
    reference.generation_config = generation
    settings = {name: getattr(generation, name) for name in CHANGE_LOGITS if with_defaults}
    options = {name: value for name, value in settings.items() if value not in (None, [], {})}
    ties = failures = 0
    for result in results:
        (ours,) = result.outputs
        limit = len(ours.token_ids)
        if ours.finish_reason == "stop":
            limit += 1  # Hugging Face must stop at the end token by itself
        theirs = reference_greedy(reference, result.prompt_token_ids, limit, **options)
        difference = first_difference(ours.token_ids, theirs)
        label = repr((result.prompt or "")[:50])
        if difference is None:
            if list_matches:
                print(f"same       {label}: {len(ours.token_ids)} tokens")
            continue
        if difference.is_tie:
            ties += 1
        else:
            failures += 1
        print(
            f"{'tie      ' if difference.is_tie else 'DIFFERENT'}  {label}: new token "
            f"{difference.index + 1} is {describe(difference.ours)} here and "
            f"{describe(difference.theirs)} in Hugging Face; logit gap {difference.gap:.2e}"
        )
    same = len(results) - ties - failures
    note = f", and {ties} parted at a tie" if ties else ""
    print(f"Parity: {same} of {len(results)} answers equal Hugging Face's, token for token{note}.")
    if failures:
        raise typer.Exit(1)


def _swap_for_reference(llm: "LLM", model: str, revision: str | None) -> Any:
    """The two models are never in memory at once."""
    import transformers

    from minipaged.parity import load_reference

    llm.close()
    gc.collect()
    transformers.logging.disable_progress_bar()
    return load_reference(model, revision=revision)
