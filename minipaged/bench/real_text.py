"""Our own prompts for speculation. Answers to random token ids loop, which overstates its gain."""

LOOP_WORDS, LOOP_SHARE = 6, 0.25

OPEN_QUESTIONS = [
    "Why is the sky blue during the day but red at sunset?",
    "Explain how a hash table works, and when it becomes slow.",
    "What should I think about before adopting a dog?",
    "Write a short story about a lighthouse keeper who finds a map.",
    "How did the printing press change life in Europe?",
    "Describe how bread rises, for someone who has never baked.",
    "What is the difference between weather and climate?",
    "Give me advice for my first week in a new job.",
]

EDITS = [
    """Correct the spelling mistakes in this text. Reply with the corrected text only.

The town libary will be closed for repairs from the first of March untill the end of April. During \
that time, books can be returned at the post office on Mill Street, and no fines will be charged. \
Readers who have reserved a book will recieve a letter when it is ready to collect. The children's \
reading hour moves to the school hall, and will take place every Saturday morning as usual. We are \
sorry for the trouble, and we look forward to welcoming you back to a warmer, brighter bilding.""",
    """Rename the variable `total` to `balance` in this code, and show the whole function.

```python
def apply_payments(account, payments):
    total = account.opening_amount
    for payment in payments:
        if payment.kind == "deposit":
            total += payment.amount
        elif payment.amount <= total:
            total -= payment.amount
        else:
            raise ValueError(f"Cannot take {payment.amount} from {total}")
    account.history.append(total)
    return total
```""",
    """Add type hints to this function, and show the whole function.

```python
def count_words(lines, shortest):
    counts = {}
    for line in lines:
        for word in line.lower().split():
            word = word.strip(".,;:!?")
            if len(word) >= shortest:
                counts[word] = counts.get(word, 0) + 1
    return sorted(counts.items(), key=lambda item: item[1], reverse=True)
```""",
    """Rewrite this message with Thursday in place of Tuesday. Change nothing else.

Dear all, the planning meeting will be held on Tuesday at ten in the small room on the second \
floor. Please bring last month's sales figures and a list of the orders that are still open. If \
you cannot come on Tuesday, send your notes to the office by noon on the day before. After the \
meeting there will be a short tour of the new warehouse, so wear shoes that you can walk in.""",
    """In this JSON, change the port to 9090. Show the whole JSON.

{
  "service": "inventory",
  "host": "localhost",
  "port": 8080,
  "database": {"name": "stock", "user": "reader", "pool_size": 12, "timeout_seconds": 30},
  "logging": {"level": "warning", "file": "inventory.log", "keep_days": 14},
  "features": ["barcode_search", "low_stock_alerts", "weekly_report"]
}""",
    """Turn these instructions into a numbered list, keeping the words of each sentence.

Rinse the rice in cold water until the water runs clear. Put it in a heavy pan with twice its \
volume of water and a pinch of salt. Bring it to the boil, cover the pan and turn the heat as low \
as it will go. Leave it for twelve minutes without lifting the lid. Take the pan off the heat and \
let it stand for five minutes more. Loosen the grains with a fork before serving.""",
    """Quote, word for word, every sentence of this report that mentions the bridge.

The storm reached the valley shortly after midnight. The old stone bridge was closed at two in the \
morning, when the river rose above the second mark. Several farms lost power for most of the day. \
Engineers inspected the bridge on Friday and found a long crack in the northern arch. The school \
stayed open. The council expects the bridge to remain closed to lorries until the spring.""",
    """Extract the orders from this note as a JSON list with the fields item, quantity and town.

We need to send 40 boxes of copper nails to Leeds, 12 rolls of garden netting to Bristol, 75 tins \
of green paint to Glasgow, and 8 wooden ladders to Norwich.""",
]

TEXT_WORKLOADS = {"open-questions": OPEN_QUESTIONS, "edits": EDITS}


def is_loop(answer: str) -> bool:
    """Whether much of an answer repeats the answer itself. A lookup predicts that too easily."""
    words = answer.split()  # not tokens, which differ as a loop's indentation grows
    runs = [tuple(words[i : i + LOOP_WORDS]) for i in range(len(words) - LOOP_WORDS + 1)]
    return len(set(runs)) < (1 - LOOP_SHARE) * len(runs)
