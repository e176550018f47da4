#!/usr/bin/perl
# Run as a job's account once the job is over. Discards the kernel keyrings that belong to the account
# rather than to a process. Its argument is the number of the keyctl system call.

my ($GET_KEYRING_ID, $INVALIDATE, $GET_PERSISTENT) = (0, 21, 22);
my ($PROCESS_KEYRING, $USER_KEYRING, $USER_SESSION_KEYRING) = (-2, -4, -5);
my $EACCES = 13;

sub keyctl {
    my ($operation, $first, $second) = @_;
    my $result = syscall($ARGV[0] + 0, $operation, $first, $second);
    die "a job has locked one of the account's keyrings\n" if $result < 0 && $! == $EACCES;
    return $result;
}

# All are looked up first, since for a moment after one is invalidated the kernel finds none of them.
my @keyrings = map { keyctl($GET_KEYRING_ID, $_, 0) } $USER_KEYRING, $USER_SESSION_KEYRING;
push @keyrings, keyctl($GET_PERSISTENT, -1, $PROCESS_KEYRING);
keyctl($INVALIDATE, $_, 0) for grep { $_ > 0 } reverse @keyrings;
