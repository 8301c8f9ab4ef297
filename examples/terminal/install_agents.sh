#!/usr/bin/env bash
# Installs the programs of agents.py into a folder that containers can mount at /opt/agents.
# It needs Linux, Node.js 20 or later, and the Python version that the containers have.
set -euo pipefail
folder=$1
mkdir -p "$folder/bin"
npm install --prefix "$folder" --silent --ignore-scripts --no-audit --no-fund --no-package-lock \
    @openai/codex@0.177.4 opencode-ai@1.19.5 @qwen-code/qwen-code@0.15.10 @anthropic-ai/claude-code@2.1.358
"${PYTHON:-python3}" -m pip install --quiet --upgrade --target "$folder/python" mini-swe-agent==2.4.6

cd "$folder/bin"
cp "$(command -v node)" node
arch=$(node --print process.arch)
ln -sf ../node_modules/.bin/{codex,qwen} .
ln -sf "../node_modules/opencode-linux-$arch/bin/opencode" "../node_modules/@anthropic-ai/claude-code-linux-$arch/claude" .
# Not by PYTHONPATH, which the model's own commands would inherit.
cat > mini <<'END'
#!/usr/bin/env python3
import sys

sys.path.insert(0, "/opt/agents/python")
from minisweagent.run.mini import app

app()
END
chmod +x mini
