#!/bin/sh
echo "Hello from $(id -un), in $PWD"
echo "This line went to stderr" >&2
echo "This file was made on the instance" >hello.txt
