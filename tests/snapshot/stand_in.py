"""A rank without torch, which offers what NCCL would: a dump pipe and a RAS service.

With "launch", it starts one rank for each further argument, as torchrun would.
"""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time


def launch(roles):
    for rank, role in enumerate(roles):
        place = dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
        size = dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(len(roles)))
        environ = os.environ | place | size | {"TORCHELASTIC_RUN_ID": "none"}
        # The shell stays, as a wrapper script's does.
        subprocess.Popen(["sh", "-c", '"$@"; :', "sh", sys.executable, __file__, role], env=environ)
    time.sleep(600)


def serve_dumps(pipe, rank):
    while os.read(pipe, 2):
        shutil.copy(f"prepared/rank_{rank}", os.environ["TORCH_FR_DUMP_TEMP_FILE"] + rank)


def serve_ras(listener):
    while True:
        connection, _ = listener.accept()
        with connection, connection.makefile() as commands, open("asked", "a") as asked:
            for command in commands:
                asked.write(command)
                if "STATUS" in command:
                    with open("ras", "rb") as report:
                        connection.sendall(report.read())
                    break
                connection.sendall(b"ERROR: Unknown command " + command.encode())


def rank_main(role):
    rank = os.environ["RANK"]
    if role != "pipeless" and (prefix := os.environ.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")):
        os.mkfifo(f"{prefix}{rank}.pipe")
        if role != "deaf":
            pipe = os.open(f"{prefix}{rank}.pipe", os.O_RDWR)
            threading.Thread(target=serve_dumps, args=(pipe, rank), daemon=True).start()
    if rank == "0" and os.path.exists("ras"):
        listener = socket.create_server(("127.0.0.1", int(os.environ["NCCL_RAS_ADDR"][10:])))
        threading.Thread(target=serve_ras, args=[listener], daemon=True).start()
    with open(f"ready{rank}", "w") as note:
        note.write(str(os.getpid()))
    if role == "wait":
        library = {"time": time}
        exec(compile("def all_reduce(): time.sleep(600)", "distributed_c10d.py", "exec"), library)
        library["all_reduce"]()
    elif role == "count":
        for _step in range(6000):
            time.sleep(0.1)
    elif role != "exit":
        time.sleep(600)


if __name__ == "__main__":
    launch(sys.argv[2:]) if sys.argv[1] == "launch" else rank_main(sys.argv[1])
