"""Reading back what W&B wrote offline."""

import json

from wandb.proto.wandb_internal_pb2 import Record


def records(path):
    """Yield the records of a .wandb file, a LevelDB log: a 7-byte header, then fragments within blocks of 32 KiB."""
    data, position, record = path.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        record += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last fragment of one
            yield Record.FromString(record)
            record = b""


def read(folder):
    """Return W&B's run record for each start of the run in `folder`, and the rows that all the starts logged."""
    found = [record for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")) for record in records(path)]
    history = [
        {metric.key or ".".join(metric.nested_key): json.loads(metric.value_json) for metric in record.history.item}
        for record in found
        if record.HasField("history")
    ]
    return [record.run for record in found if record.HasField("run")], history
