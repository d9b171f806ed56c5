from nemo_rl.chat.reply_parser import render_turn as render_turn  # MOVED
