#!/usr/bin/perl
# What the startd starts in place of condor_starter, where jobs get namespaces. It becomes the starter.
#
# A starter serves one job, and hands down its IPC namespace and its session keyring. Given new ones, it
# keeps the job from its neighbours', and the kernel frees what the job put there when the starter ends.

my ($CLONE_NEWIPC, $KEYCTL_JOIN_SESSION_KEYRING) = (0x08000000, 1);
my ($unshare, $keyctl, $starter) = split " ", $ENV{EC2E_STARTER}, 3;

# The startd also asks the starter what it can do, and does not do that as root.
if ($ARGV[0] ne "-classad") {
    syscall($unshare + 0, $CLONE_NEWIPC) == 0 or die "cannot make an IPC namespace: $!\n";
    # This fails only where keyrings cannot be used at all.
    syscall($keyctl + 0, $KEYCTL_JOIN_SESSION_KEYRING, 0);
}
exec {$starter} "condor_starter", @ARGV or die "cannot run $starter: $!\n";
