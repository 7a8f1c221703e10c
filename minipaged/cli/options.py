"""Flags that several commands share, declared once."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Command = Callable[..., None]
Flags = dict[str, tuple[Any, str]]  # name -> (type, help)

Model = Annotated[str, typer.Option("--model", "-m", help="A Hugging Face name or a folder.")]

ENGINE: Flags = {
    "tokenizer": (str, "A name or folder, if not the model's."),
    "revision": (str, "The model's branch, tag or commit."),
    "trust_remote_code": (bool, "Let the tokenizer run code from its repository."),
    "dtype": (str, "auto, float32, bfloat16 or float16."),
    "device": (str, "auto, cpu, cuda or cuda:N."),
    "attention_backend": (str, "auto, cpu, triton or reference."),
    "model_impl": (str, "auto, native or transformers."),
    "tensor_parallel_size": (int, "Split the model over this many processes or GPUs."),
    "enforce_eager": (bool, "Do not replay decode steps from graphs."),
    "block_size": (int, "Tokens in a block, 1 to 256. Default: 16."),
    "num_blocks": (int, "The pool's size in blocks."),
    "kv_cache_memory_bytes": (int, "The pool's size in bytes."),
    "gpu_memory_utilization": (float, "The share of the GPU to use. Default: 0.9."),
    "enable_prefix_caching": (bool, "Reuse the K/V of repeated prefixes. Default: on."),
    "max_model_len": (int, "The longest prompt plus output."),
    "max_num_seqs": (int, "The most sequences in a step."),
    "max_num_batched_tokens": (int, "The most tokens in a step."),
    "preemption_mode": (str, "recompute or swap. Default: recompute."),
    "swap_space": (float, "GiB of host memory for swapping. Default: up to 4."),
}

SAMPLING: Flags = {
    "n": (int, "Answers for each prompt. Default: 1."),
    "temperature": (float, "0 is greedy. Default: the model's generation config."),
    "top_k": (int, "Keep the k most likely tokens."),
    "top_p": (float, "Keep the most likely tokens that add up to p."),
    "min_p": (float, "Drop tokens less likely than this share of the best."),
    "repetition_penalty": (float, "Above 1 discourages tokens already seen."),
    "seed": (int, "Makes sampling repeatable."),
    "stop": (list[str], "End at this text. May be repeated."),
}


def flag_group(name: str, flags: Flags) -> Callable[[Command], Command]:
    """Turn a command's parameter `name` into these flags. It receives those given, as a dict."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            values = {flag: arguments.pop(flag) for flag in flags}
            given = {flag: value for flag, value in values.items() if value is not None}
            command(**arguments, **{name: given})

        signature = inspect.signature(command)
        parameters = [p for p in signature.parameters.values() if p.name != name]
        for flag, (kind, description) in flags.items():
            option = typer.Option(
                help=description, rich_help_panel=name.title(), show_default=False
            )
            annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
            parameters.append(
                inspect.Parameter(
                    flag, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
                )
            )
        wrapper.__dict__["__signature__"] = signature.replace(parameters=parameters)
        wrapper.__annotations__ = {p.name: p.annotation for p in parameters}
        return wrapper

    return decorate


engine_flags = flag_group("engine", ENGINE)
sampling_flags = flag_group("sampling", SAMPLING)
