sh @package/data/ami/configure.sh --undo
