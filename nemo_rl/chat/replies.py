from nemo_rl.chat.parser_choice import NO_PARSER as NO_PARSER  # MOVED
from nemo_rl.chat.parser_choice import check_writes_tools as check_writes_tools  # MOVED
from nemo_rl.chat.parser_choice import find_parser as find_parser  # MOVED
