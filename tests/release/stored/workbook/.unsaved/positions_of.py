# {"format": 1, "saved": "4f53cda18c2baa0c0354bb5f9a3ecbe5ed12ab4d8e11ba873c2f11161202b945"}
def positions_of(mask):
    return (mask.cumsum(1) - 1).clamp(min=0)
