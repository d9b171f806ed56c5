"""The kinds of data set that a recipe can name in `dataset_name`, and that have a counterpart here."""

CLEVR = "clevr-cogent"
GEOMETRY3K = "geometry3k"
# Each of CLEVR-CoGenT's splits is a data set of its own on the hub.
CLEVR_SPLITS = {
    "train": "MMInstruction/Clevr_CoGenT_TrainA_70K_Complex",
    "valA": "MMInstruction/Clevr_CoGenT_ValA",
    "valB": "MMInstruction/Clevr_CoGenT_ValB",
}
# NeMo RL's built-in data sets, by name in lower case, with our settings for each. A recipe's keys override these.
HUB_DATASETS: dict[str, dict[str, str]] = {
    "openmathinstruct-2": {
        "dataset_name": "nvidia/OpenMathInstruct-2",
        "split": "train_1M",
        "input_key": "problem",
        "output_key": "expected_answer",
    },
    "deepscaler": {"dataset_name": "agentica-org/DeepScaleR-Preview-Dataset", "split": "train", "output_key": "answer"},
    "aime2024": {"dataset_name": "HuggingFaceH4/aime_2024", "split": "train", "output_key": "answer"},
    "dapomath17k": {"dataset_name": "BytedTsinghua-SIA/DAPO-Math-17k", "split": "train"},
    "dapomathaime2024": {"dataset_name": "BytedTsinghua-SIA/AIME-2024", "split": "train"},
    "gsm8k": {"dataset_name": "openai/gsm8k", "split": "train"},
    "squad": {"dataset_name": "rajpurkar/squad", "split": "train", "input_key": "question", "output_key": "answers"},
    "helpsteer3": {"dataset_name": "nvidia/HelpSteer3", "subset": "preference", "split": "train"},
    "tulu3_sft_mixture": {"dataset_name": "allenai/tulu-3-sft-mixture", "split": "train"},
    "tulu3preference": {"dataset_name": "allenai/llama-3.1-tulu-3-8b-preference-mixture", "split": "train"},
    CLEVR: {"input_key": "problem", "output_key": "solution"},
    GEOMETRY3K: {
        "dataset_name": "hiyouga/geometry3k",
        "split": "train",
        "input_key": "problem",
        "output_key": "answer",
    },
}
# NeMo RL's classes that read a `data_path`, by name in lower case, with their default columns.
FILE_DATASETS: dict[str, dict[str, str]] = {
    "responsedataset": {"input_key": "input", "output_key": "output"},
    "openai_format": {"input_key": "messages"},
    "preferencedataset": {},
    "binarypreferencedataset": {},
}
# Each kind of NeMo RL's data sets reads only some of the keys that name columns. Any other kind has fixed columns.
COLUMN_KEYS_BY_KIND = {
    "responsedataset": ("input_key", "output_key"),
    "openai_format": ("chat_key", "system_key"),
    "binarypreferencedataset": ("prompt_key", "chosen_key", "rejected_key"),
    "openmathinstruct-2": ("output_key",),
}
COLUMN_KEYS = {key for keys in COLUMN_KEYS_BY_KIND.values() for key in keys}
