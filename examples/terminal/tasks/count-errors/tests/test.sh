#!/bin/bash
# Two named rewards. The episode earns their mean.
holds() { [[ -f $1 && ! -L $1 && $(< "$1") == "$2" ]] && echo 1 || echo 0; }
count=$(holds /app/count.txt 5)
worst=$(holds /app/worst.txt /pay)
echo "{\"count\": $count, \"worst\": $worst}" | tee /logs/verifier/reward.json
