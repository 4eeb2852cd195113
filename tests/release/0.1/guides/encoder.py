import treadle

vectors = treadle.load("runs/encoder").embed(["Where is my card?", "My card has not come."])  # [2, width]
labels = treadle.load("runs/classifier").classify(["Where is my card?", ("A premise.", "A hypothesis.")])
