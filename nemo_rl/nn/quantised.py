from nemo_rl.nn.pretrained import QUANTISATION_REMEDY as REMEDY  # MOVED
