//! The rig's faults are what they claim to be; the other tests would pass vacuously otherwise.

use crate::support::{Node, Rig};

#[test]
fn a_cut_drops_traffic_both_ways_until_it_is_mended() {
    let rig = Rig::new("image-busybox");
    let [a, b] = ["a", "b"].map(|name| rig.node(name).entrypoint("sleep").args(["600"]).start());
    b.wait_until_started();
    let ping = |from: &Node, to: &str, seconds: &str| {
        from.exec(["ping", "-c1", "-W", seconds, &rig.address(to).to_string()])
    };
    let echoes_received = |node: &Node| {
        let counters = node.exec(["awk", "/^Icmp: [0-9]/ { print $2 }", "/proc/net/snmp"]);
        counters.assert_success().stdout.clone()
    };
    ping(&a, "b", "60").assert_success();

    b.cut_off();
    let before = [&a, &b].map(echoes_received);
    for (from, to) in [(&a, "b"), (&b, "a")] {
        let lost = ping(from, to, "1");
        assert_eq!(lost.assert_stdout_has("100% packet loss").stderr, "");
    }
    assert_eq!([&a, &b].map(echoes_received), before);

    b.reconnect();
    ping(&b, "a", "60").assert_success();
}
