#!/usr/bin/perl
# The startd's fetch hook and the starter's exit hook: hands the ad to the agent, and prints its answer.
#
# It runs twice for every job, and Python takes four times as long to start. HTCondor's packages need Perl.
# The Socket module would double its time, hence the numbers.

my ($AF_UNIX, $SOCK_STREAM, $SHUT_WR) = (1, 1, 1);
# The fetch hook has no argument. The exit hook's is "exit" or "evict".
my $verb = shift // "fetch";

socket(my $agent, $AF_UNIX, $SOCK_STREAM, 0) or die "cannot make a socket: $!\n";
connect($agent, pack("S", $AF_UNIX) . "\0$ENV{EC2E_AGENT_SOCKET}") or die "cannot reach the agent: $!\n";
select($agent);
$| = 1;
undef $/;
print "$verb\n" . <STDIN> or die "cannot write to the agent: $!\n";
shutdown($agent, $SHUT_WR);
print STDOUT <$agent>;
