from nemo_rl.chat.model_files import TEMPLATE_FILE as TEMPLATE_FILE  # MOVED
from nemo_rl.chat.model_files import model_file as model_file  # MOVED
from nemo_rl.chat.model_files import processor_files as processor_files  # MOVED
from nemo_rl.chat.model_files import processor_template as processor_template  # MOVED
