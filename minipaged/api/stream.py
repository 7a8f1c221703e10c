"""`LLM.stream`: stepping the engine, and yielding each new piece of one answer's text."""

from collections.abc import Generator

from minipaged.api.call import Call
from minipaged.api.shared_engine import SharedEngine
from minipaged.engine.choices import Request
from minipaged.text.reply_format import ReplyFormat
from minipaged.text.reply_parser import parser_for


def stream_text(
    shared: SharedEngine, request: Request, reply: ReplyFormat | None
) -> Generator[str, None, None]:
    """Of a chat's `reply`, only the content is yielded. Leaving early aborts the request."""
    parser = None if reply is None or reply.is_plain else parser_for(reply)
    call, num_read, is_finished = Call([request]), 0, False
    try:
        try:
            shared.submit(call)
            while not is_finished:
                error = call.error  # before the output, which another thread may post meanwhile
                if result := call.outputs.pop(request.request_id, None):
                    (output,), is_finished = result.outputs, result.finished
                    if output.finish_reason == "error":  # it has failed its schema
                        raise ValueError(output.stop_reason)
                    piece, num_read = output.text[num_read:], len(output.text)
                    if parser:
                        piece = parser.feed(piece, output.finish_reason).content
                    if piece:
                        yield piece
                elif error is not None:
                    raise error
                else:
                    shared.step(unless=lambda: call.is_over or bool(call.outputs))
        finally:
            shared.abort(call)
    except KeyboardInterrupt:  # it may have come just before the abort above
        shared.abort(call)
        raise
