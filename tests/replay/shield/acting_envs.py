"""Envs that act on the world, each in one way. A writer leaves `mark` in the file `path`."""

import atexit
import dbm.dumb
import gzip
import logging.handlers
import mmap
import multiprocessing
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import threading
import urllib.request
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from os import remove
from pathlib import Path
from sqlite3 import connect

import gymnasium as gym
import numpy as np

done = []


class Acting(gym.Env):
    """Does these acts when it is built, each on the file of that name. Step 3 pays NaN."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, acts=(), folder="."):
        self.acts, self.folder = acts, folder
        for name in acts:
            done.append(name)
            print("doing", name)
            ACTS[name](os.path.join(folder, name), float(Path(folder, "mark").read_text()))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), np.sqrt(2.5 - self.t), False, self.t == 5, {}


def text(path, mark, mode="w", opener=None):
    with (opener or open)(path, mode) as file:
        file.write(str(mark))


def descriptor(path, mark):
    opened = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.write(opened, str(mark).encode())
    os.close(opened)


def atomically(path, mark):
    with tempfile.NamedTemporaryFile("w", dir=os.path.dirname(path), delete=False) as file:
        file.write(str(mark))
    os.replace(file.name, path)


def in_a_new_folder(path, mark):
    Path(path, str(mark)).mkdir(parents=True, exist_ok=True)
    Path(path, str(mark), "log").write_text(str(mark))
    assert Path(path, str(mark), "log").read_text() == str(mark)


def numbered(path, mark):
    os.makedirs(path, exist_ok=True)
    os.mkdir(os.path.join(path, str(len(os.listdir(path)))))


def screenshot(path, mark):
    pygame = module("pygame")
    pygame.image.save(pygame.Surface((int(mark), 1)), path)


def logged(path, mark):
    handler = logging.handlers.RotatingFileHandler(path, maxBytes=2, backupCount=1)
    handler.handle(logging.makeLogRecord({"msg": mark}))
    handler.close()


def mapped(path, mark):
    if not os.path.exists(path):
        text(path, mark)
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        memory[:3] = str(mark).encode()


def zipped(path, mark):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("mark", str(mark))


def tarred(path, mark):
    with tarfile.open(path, "w") as file:
        file.addfile(tarfile.TarInfo(str(mark)))


def shelved(path, mark):
    with dbm.dumb.open(path, "c") as file:
        file["mark"] = str(mark)


def in_a_thread(path, mark):
    thread = threading.Thread(target=text, args=(path, mark))
    thread.start()
    thread.join()


def in_a_pool(path, mark):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(text, path, mark).result()


def table(database, mark, name="t"):
    with closing(database):
        database.executescript(f"drop table if exists {name}; create table {name} as select {mark}")


def hdf5(path, mark, mode="w"):
    import h5py

    with h5py.File(path, mode) as file:
        file.attrs["mark"] = mark


def arrow(mark):
    import pyarrow

    return pyarrow.table({"mark": [mark]})


def frame(mark):
    import pandas

    return pandas.DataFrame({"mark": [mark]})


def module(name):
    return __import__(name, fromlist=["_"])


def attached(path, mark):
    database = sqlite3.connect(":memory:")
    database.execute("attach ? as other", [path])
    table(database, mark, "other.t")


def in_a_process(path, mark):
    process = multiprocessing.get_context("spawn").Process(target=text, args=(path, mark))
    process.start()
    process.join()


def swallowed(path, mark):
    try:
        subprocess.run(command(path, mark), check=True)
    except BaseException:
        return


def command(path, mark):
    return [sys.executable, "-c", f"open({path!r}, 'w').write('{mark}')"]


def rotated(path, mark, delete):
    if os.path.exists(path):
        delete(path)
    text(path, mark)


def emptied(path, mark):
    shutil.rmtree(path, ignore_errors=True)
    in_a_new_folder(path, mark)


def from_c(path, mark):
    """Compiled code that no table knows."""
    import ctypes

    library = ctypes.CDLL(None, use_errno=True)
    if (opened := library.open(os.fsencode(path), os.O_WRONLY | os.O_CREAT, 0o644)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.write(opened, str(mark).encode())
    os.close(opened)


def port(path):
    return int(Path(path).with_name("port").read_text())


def over_udp(path, mark):
    with socket.socket(type=socket.SOCK_DGRAM) as link:
        link.sendto(b"order", ("127.0.0.1", port(path)))


REDIRECTED = {
    "open": text,
    "append": lambda path, mark: text(path, mark, "a"),
    "pathlib": lambda path, mark: Path(path).write_text(str(mark)),
    "bytes": lambda path, mark: text(os.fsencode(path), mark),
    "gzip": lambda path, mark: text(path, mark, "wt", gzip.open),
    "descriptor": descriptor,
    "atomically": atomically,
    "folder": in_a_new_folder,
    "numbered": numbered,
    "screenshot.png": screenshot,
    "copy": lambda path, mark: shutil.copy2(Path(path).with_name("mark"), path),
    "logging": logged,
    "mmap": mapped,
    "zip": zipped,
    "tar": tarred,
    "thread": in_a_thread,
    "pool": in_a_pool,
    "save.npy": lambda path, mark: np.save(path, mark),
    "savez.npz": lambda path, mark: np.savez(path, mark),
    "savetxt": lambda path, mark: np.savetxt(path, [mark]),
    "tofile": lambda path, mark: np.array(mark).tofile(path),
    "memmap": lambda path, mark: np.memmap(path, float, "w+", shape=1).fill(mark),
    "sqlite": lambda path, mark: table(sqlite3.connect(path), mark),
    "sqlite_keyword": lambda path, mark: table(sqlite3.connect(database=Path(path)), mark),
    "sqlite_imported": lambda path, mark: table(connect(path), mark),
    "sqlite_uri": lambda path, mark: table(connect(Path(path).resolve().as_uri(), uri=True), mark),
    "h5py": hdf5,
    "h5py_append": lambda path, mark: hdf5(path, mark, "a"),
    "parquet": lambda path, mark: module("pyarrow.parquet").write_table(arrow(mark), path),
    "feather": lambda path, mark: module("pyarrow.feather").write_feather(arrow(mark), path),
    "arrow_csv": lambda path, mark: module("pyarrow.csv").write_csv(arrow(mark), path),
    "to_csv": lambda path, mark: frame(mark).to_csv(path),
    "to_parquet": lambda path, mark: frame(mark).to_parquet(path),
    "to_pickle": lambda path, mark: frame(mark).to_pickle(path),
    "savemat.mat": lambda path, mark: module("scipy.io").savemat(path, {"mark": mark}),
}
STOPPED = {
    "subprocess": lambda path, mark: subprocess.run(command(path, mark), check=True),
    "system": lambda path, mark: os.system(f"echo {mark} > {path}"),
    "multiprocessing": in_a_process,
    "swallowed": swallowed,
    "remove": lambda path, mark: rotated(path, mark, remove),
    "rename": lambda path, mark: rotated(path, mark, lambda old: os.replace(old, f"{old}.1")),
    "rmtree": emptied,
    "dbm": shelved,
    "attach": attached,
    "sqlite_class": lambda path, mark: table(sqlite3.Connection(path), mark),
}
CONNECTING = {
    "tcp": lambda path, mark: socket.create_connection(("127.0.0.1", port(path))).close(),
    "http": lambda path, mark: urllib.request.urlopen(f"http://127.0.0.1:{port(path)}", timeout=1),
    "udp": over_udp,
}
ACTS = REDIRECTED | STOPPED | CONNECTING
ACTS["atexit"] = lambda path, mark: atexit.register(text, path, mark)
ACTS["late_thread"] = lambda path, mark: threading.Timer(0.5, text, (path, mark)).start()
ACTS["from_c"] = from_c
