"""Loading, copying and fingerprinting users' code: rewards, tools, environments, losses and advantage functions.

A user names code in the config (`loading.py`), or passes it to `nemo_rl.train` as an object, which is pickled for the
processes that call it (`copying.py`). A checkpoint stores a digest of the code, so that a resume notices a change
(`digest.py`). Nothing here imports torch.
"""

from nemo_rl.runtime.user_code.copying import pickled, unpickled
from nemo_rl.runtime.user_code.digest import object_digest
from nemo_rl.runtime.user_code.loading import IMPORT_SECONDS, SourceSnapshot, UserImporter, load_object

__all__ = ["IMPORT_SECONDS", "SourceSnapshot", "UserImporter", "load_object", "object_digest", "pickled", "unpickled"]
