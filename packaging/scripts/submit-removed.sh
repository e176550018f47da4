condor_reconfig >/dev/null 2>&1 || exit 0
# The router stamps jobs until it has reread its routes. condor_qedit fails once no job matches.
for _ in 1 2 3 4 5; do
    sleep 2
    condor_qedit -constraint 'EC2Route isnt undefined' EC2Route=undefined EC2WaitReason=undefined \
        >/dev/null 2>&1 || break
done
