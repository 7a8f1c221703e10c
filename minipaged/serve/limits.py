"""The most that one HTTP request may ask. Each lies above real use; docs/serving.md lists them."""

BODY_BYTES = 4 * 2**20
UNREAD_BYTES = 32 * 2**20  # of all large bodies that are arriving or being parsed
STORED_BYTES = 64 * 2**20  # of all the responses that are remembered
LARGE_BODY = 32 * 2**10
BODY_SECONDS = 60
PROMPTS = 256
MESSAGES = 4096
N = 128
ANSWERS = 1024  # prompts times n
CHARACTERS_PER_TOKEN = 32  # a text with more than this for each token of context is not tokenised
STOP_STRINGS = 64
STOP_LENGTH = 1024
LISTED_TOKENS = 1024  # in logit_bias, and in stop_token_ids
BAD_WORDS = 256
BAD_WORD_LENGTH = 128
SALT_LENGTH = 1024
TOP_LOGPROBS = 20
LOGPROBS = 1_000_000  # in one reply; also the most tokens echoed
