# Listens on a loopback port in a container, and carries each connection over standard input and output.
# A frame is its kind, the connection's number, its length and its data. O opens, D has data, C closes,
# R says that the port is ready, and Q ends the relay.
#
# It is in Perl, since every Debian and Ubuntu image has that, and many have no Python.

use strict;
use IO::Select;
use IO::Socket::INET;

$SIG{PIPE} = 'IGNORE';
binmode STDIN;
binmode STDOUT;
$| = 1;

my $listener = IO::Socket::INET->new(
    LocalAddr => '127.0.0.1', LocalPort => $ARGV[0], Listen => 128, ReuseAddr => 1,
) or exit 1;
my $watched = IO::Select->new(\*STDIN, $listener);
my ($count, $unread, %client_of, %number_of) = (0, '');

sub send_frame { print pack('a N n/a', @_) }

sub drop {
    my $client = delete $client_of{ $_[0] } or return;
    delete $number_of{$client};
    $watched->remove($client);
    close $client;
}

sub take_frames {
    while (length $unread >= 7) {
        my ($kind, $number, $length) = unpack 'a N n', $unread;
        return if length $unread < 7 + $length;
        my $data = substr substr($unread, 0, 7 + $length, ''), 7;
        exit 0 if $kind eq 'Q';
        drop($number) if $kind eq 'C';
        print { $client_of{$number} } $data if $client_of{$number};
    }
}

send_frame('R', 0, '');
while (1) {
    for my $ready ($watched->can_read) {
        if ($ready == $listener) {
            my $client = $listener->accept or next;
            $number_of{$client} = ++$count;
            $client_of{$count} = $client;
            $watched->add($client);
            send_frame('O', $count, '');
        } elsif ($ready == \*STDIN) {
            sysread STDIN, $unread, 65536, length $unread or exit 0;
            take_frames();
        } elsif (my $number = $number_of{$ready}) {
            if (sysread $ready, my $data, 60000) {
                send_frame('D', $number, $data);
            } else {
                drop($number);
                send_frame('C', $number, '');
            }
        }
    }
}
