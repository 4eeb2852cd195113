import treadle

model = treadle.load("runs/writer")
reading = model.read("The weaver mends the red wool at dawn.")  # the only pass over the context

reading.hidden  # [tokens, width] from the reader, for a task head
reading.logits()  # the reader's, for the next token
reading.query(" Topic:")  # the reader's hidden states for a text that follows
reading.ask(" Topic:", max_tokens=5)  # what the reader generates after it
for prompt in ("Who?", "When?"):
    print(reading.write(prompt, temperature=0))
