import treadle
from treadle.inference.chat import Conversation

talk = Conversation(treadle.load("runs/chat"))
print("".join(talk.reply("A latte, please.", temperature=0)))
