#!/bin/sh
# Adds up the squares from 1 to $1, slowly, and takes a checkpoint after each.
step=0 sum=0
if [ -e checkpoint.state ]; then read -r step sum <checkpoint.state; fi

step=$((step + 1))
sum=$((sum + step * step))
sleep 1
echo "step $step on $(sed -n 's/^Machine = "\(.*\)"/\1/p' "$_CONDOR_MACHINE_AD")"

if [ "$step" -lt "$1" ]; then
    echo "$step $sum" >checkpoint.state
    exit 85
fi
echo "$sum" >checkpoint.txt
