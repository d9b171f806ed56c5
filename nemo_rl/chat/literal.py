from nemo_rl.chat.tokenizer import TOKEN_BREAK as BREAK  # MOVED
