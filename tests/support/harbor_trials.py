"""Harbor's own trial on podman, as the reference. Its stock providers need Compose and a registry."""

import asyncio
import os
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ["HARBOR_TELEMETRY"] = "0"
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.models.trial.config import AgentConfig, EnvironmentConfig, TaskConfig, TrialConfig
from harbor.trial.trial import Trial

from rollgym.sandboxes.archives import folder_digest

ULIMITS = ("--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096")


async def podman(*arguments, check=True):
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec("podman", *map(str, arguments), **pipes)
    out, err = (data.decode(errors="replace") for data in await process.communicate())
    if check and process.returncode:
        raise RuntimeError(err)
    return ExecResult(stdout=out, stderr=err, return_code=process.returncode)


class Podman(BaseEnvironment):
    """As Harbor's Docker provider does, it keeps the entrypoint and mounts the logs. It has no network."""

    def __init__(self, *arguments, build_args=(), **keywords):
        super().__init__(*arguments, **keywords)
        self.build_args, self.name = build_args, f"harbor-{os.urandom(6).hex()}"

    @staticmethod
    def type():
        return "podman-without-compose"

    @property
    def capabilities(self):
        return EnvironmentCapabilities(disable_internet=True, mounted=True)

    def _validate_definition(self):
        pass

    async def start(self, force_build):
        config = self.task_env_config
        image = config.docker_image or f"localhost/harbor:{folder_digest(self.environment_dir)}"
        if (await podman("image", "exists", image, check=False)).return_code:
            await podman(
                "build", "--pull-never", *ULIMITS, *self.build_args, "-t", image, self.environment_dir
            )
        flags = [
            f"--cpus={config.cpus or 1}",
            f"--memory={config.memory_mb or 2048}m",
            "--network=none",
            *ULIMITS,
        ]
        for mount in self._mounts:
            Path(mount["source"]).mkdir(parents=True, exist_ok=True)
            Path(mount["source"]).chmod(0o777)
            flags.append(f"--volume={mount['source']}:{mount['target']}")
        await podman(
            "run",
            "--detach",
            "--pull=never",
            f"--name={self.name}",
            *flags,
            image,
            "sh",
            "-c",
            "sleep infinity",
        )

    async def stop(self, delete):
        await podman("rm", "--force", "--time=0", self.name, check=False)

    async def exec(self, command, cwd=None, env=None, timeout_sec=None, user=None):
        flags = [f"--env={name}={value}" for name, value in (self._merge_env(env) or {}).items()]
        flags += [f"--workdir={folder}" for folder in [cwd or self.task_env_config.workdir] if folder]
        flags += [f"--user={name}" for name in [self._resolve_user(user)] if name is not None]
        return await asyncio.wait_for(
            podman("exec", *flags, self.name, "bash", "-c", command, check=False), timeout_sec
        )

    async def upload_file(self, source_path, target_path):
        await podman("cp", source_path, f"{self.name}:{target_path}")

    async def upload_dir(self, source_dir, target_dir):
        await podman("cp", f"{source_dir}/.", f"{self.name}:{target_dir}")

    async def download_file(self, source_path, target_path):
        await podman("cp", f"{self.name}:{source_path}", target_path)

    async def download_dir(self, source_dir, target_dir):
        await podman("cp", f"{self.name}:{source_dir}/.", target_dir)


async def harbors_rewards(folder, agent, build_args=()):
    """`agent` is nop, oracle or `module:Class`. The result is the named rewards, or the name of an error."""
    with TemporaryDirectory() as trials:
        config = TrialConfig(
            task=TaskConfig(path=folder),
            trials_dir=Path(trials),
            agent=AgentConfig(import_path=agent) if ":" in agent else AgentConfig(name=agent),
            environment=EnvironmentConfig(
                import_path=f"{__name__}:Podman", kwargs={"build_args": build_args, "auto_mounting": True}
            ),
        )
        result = await (await Trial.create(config)).run()
    return result.verifier_result.rewards if result.verifier_result else result.exception_info.exception_type
