//! Flags reach the nodes through no command line.

use crate::site::Site;

#[test]
fn only_the_users_own_command_shows_its_arguments() {
    let site = Site::new(2);
    // The first host starts a copy of trainit for each role.
    let hosts = "[{address: node1, user: ada, roles: [ps, worker]}, \
                 {address: node2, user: bob, ssh-port: 2222}]";
    site.write("job.yaml", format!("hosts: {hosts}\nsetup: ['ps -eww -o args >during-setup']"));
    site.write("hush-data", "");
    site.fleet(
        "run -f job.yaml --detach --env PLAIN=hush-env --data /shared/work/hush-data \
         --output out=/shared/work/hush-output python3 /programs/probe.py --token hush-argument",
    )
    .assert_success();

    for probe in site.probes(3) {
        assert_eq!(probe.argv[2..], ["--token", "hush-argument"]);
        let holders = probe.env.iter().filter(|(_, value)| value.contains("hush"));
        assert_eq!(Vec::from_iter(holders.map(|(name, _)| name)), ["PLAIN"]);
    }
    for (host, tasks) in [(0, 2), (1, 1)] {
        let listed = site.on(host, "cat /home/*/trainit-fleet/during-setup; ps -eww -o args");
        let showing: Vec<_> = listed.lines().filter(|line| line.contains("hush")).collect();
        assert_eq!(showing, vec!["python3 /programs/probe.py --token hush-argument"; tasks]);
        site.on(host, "! grep -rl 'hush-env' /home");
    }
}
