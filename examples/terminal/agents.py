"""Coding agents, unmodified, that each play a `terminal` task from inside its container.

examples/terminal/install_agents.sh .agents
rollgym run examples/terminal/agents.py:Codex --tasks examples/terminal/tasks --policy POLICY --out DIR \\
  --set mounts='{"/opt/agents": ".agents"}'

The programs are expected in /opt/agents/bin, mounted as above or built into the tasks' images.
"""

import json

from rollgym import TerminalAgent


class Installed(TerminalAgent):
    async def start(self, line, task, endpoint, **variables):
        """Run a line of bash. The instruction goes in as a variable, so that none of it is read as code."""
        variables |= {"PROMPT": task.prompt, "DO_NOT_TRACK": "1"}
        await self.run_program(f"PATH=$PATH:/opt/agents/bin; {line}", endpoint, env=variables)


class Codex(Installed):
    async def work(self, task, endpoint):
        provider = f'{{name="rollgym", base_url="{endpoint.url}", env_key="OPENAI_API_KEY"}}'
        line = (
            "codex exec --skip-git-repo-check --dangerously-bypass-approvals-and-sandbox "
            '-m "$OPENAI_MODEL" -c model_provider=rollgym -c model_providers.rollgym="$PROVIDER" '
            '-c analytics.enabled=false -c check_for_update_on_startup=false -- "$PROMPT"'
        )
        await self.start(line, task, endpoint, PROVIDER=provider)


class OpenCode(Installed):
    async def work(self, task, endpoint):
        # Its small model writes titles and the like, which must not be trained on the task's reward.
        title = endpoint.role("title", trained=False)
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": endpoint.url, "apiKey": endpoint.key},
            "models": {endpoint.model: {}, title.model: {}},
        }
        config = {
            "provider": {"rollgym": provider},
            "model": f"rollgym/{endpoint.model}",
            "small_model": f"rollgym/{title.model}",
            "permission": "allow",
            "share": "disabled",
        }
        offline = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
        variables = {f"OPENCODE_DISABLE_{name}": "1" for name in offline}
        line = 'printf %s "$PROMPT" | opencode run'
        await self.start(line, task, endpoint, OPENCODE_CONFIG_CONTENT=json.dumps(config), **variables)


class QwenCode(Installed):
    async def work(self, task, endpoint):
        settings = {"privacy": {"usageStatisticsEnabled": False}, "general": {"enableAutoUpdate": False}}
        line = (
            'mkdir -p ~/.qwen && printf %s "$SETTINGS" > ~/.qwen/settings.json && '
            'qwen --yolo --auth-type openai --prompt="$PROMPT"'
        )
        await self.start(line, task, endpoint, SETTINGS=json.dumps(settings))


class ClaudeCode(Installed):
    async def work(self, task, endpoint):
        side = endpoint.role("side", trained=False)
        await self.start(
            'claude --print --allowedTools=Bash,Read,Edit,Write -- "$PROMPT"',
            task,
            endpoint,
            ANTHROPIC_DEFAULT_HAIKU_MODEL=side.model,
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
        )


class MiniSweAgent(Installed):
    async def work(self, task, endpoint):
        await self.start(
            'mini --yolo --exit-immediately --model "openai/$OPENAI_MODEL" --task="$PROMPT"',
            task,
            endpoint,
            MSWEA_CONFIGURED="1",
            MSWEA_COST_TRACKING="ignore_errors",
            LITELLM_LOCAL_MODEL_COST_MAP="True",
        )
