import multiprocessing

# SubprocVecEnv prefers a fork server, where there is one. A worker then starts with SB3 imported,
# which saves it seconds. So only the tests that are about "spawn" name it.
if "forkserver" in multiprocessing.get_all_start_methods():
    multiprocessing.set_forkserver_preload(["sb3_contrib", "nanguard_env", "hypothesis", "pytest"])
