//! `--nnodes MIN:MAX` and `--preload`.

use crate::machine::Machine;

#[test]
fn a_node_needs_no_rank_and_the_leader_knows_itself_by_name() {
    let plan = |host: &str, more: &str| {
        Machine::new(host).plan(&format!("--leader head --nnodes 2:4 {more} -- true"))
    };
    assert_eq!(plan("head", "").place(), "hosts: worker 0 of 4, led by head");
    assert_eq!(plan("other", "")["origins"]["node_rank"], "known once the nodes have met");
    assert_eq!(
        (&plan("other", "")["min_nodes"], plan("other", "").var("WORLD_SIZE")),
        (&2.into(), "4".into())
    );
    assert_eq!(plan("other", "--node-rank 9").place(), "hosts: worker 3 of 4, led by head");
    assert_eq!(plan("other", "")["limits"]["last_call"], "30s");
    Machine::new("a").refuses("--nnodes 2:4 -- true", &["the leader is unknown", "--leader"]);
}

#[test]
fn listed_hosts_beyond_the_most_are_spares() {
    let plan = Machine::new("d").plan("--hosts a,b,c,d --nnodes 2:3 -- true");
    assert_eq!((plan.var("WORLD_SIZE"), plan.var("RANK")), ("3".into(), "2".into()));
    assert_eq!(Machine::new("a").plan("--hosts a,b --nnodes 1:8 -- true")["num_nodes"], 2);
    Machine::new("a")
        .refuses("--hosts a,b --nnodes 3:4 -- true", &["lists 2 training nodes", "needs 3"]);
}

#[test]
fn a_range_is_read_however_it_is_written() {
    for text in ["nnodes: 2:4", "nnodes: '2 : 4'", "nnodes: \"2:4\"\r\n"] {
        let plan = Machine::new("a").job(text).plan("--leader a -- true");
        assert_eq!((&plan["min_nodes"], &plan["num_nodes"]), (&2.into(), &4.into()), "{text}");
    }
    for text in ["4:2", "0:2", ":4", "2:", "2-4", "1:2:3", "1:99999"] {
        Machine::new("a")
            .refuses(&format!("--leader a --nnodes {text} -- true"), &["--nnodes", "MIN:MAX"]);
    }
    Machine::new("a").refuses("--leader a --nnodes 1:1 -- true", &["no spare can take"]);
    assert!(Machine::new("a").vars("PET_NNODES=1:1").plan("-- true")["min_nodes"].is_null());
    assert!(Machine::new("a").plan("--last-call 5s -- true").warns("no effect"));
}

#[test]
fn the_platforms_range_is_trainits_unless_torchrun_follows_it() {
    let pod = || {
        Machine::new("j-worker-1")
            .vars("KUBERNETES_SERVICE_HOST=k PET_NNODES=2:4 PET_RDZV_ENDPOINT=j-worker-0:5")
    };
    assert_eq!(pod().plan("-- python train.py")["min_nodes"], 2);
    assert_eq!(pod().plan("--launcher node -- python train.py")["min_nodes"], 2);
    assert!(pod().plan("-- torchrun train.py")["gang_port"].is_null());
    assert_eq!(pod().plan("--nnodes 2:3 -- torchrun train.py")["min_nodes"], 2);
}

#[test]
fn a_job_that_cannot_change_may_have_spares_and_no_range() {
    let servers = "--hosts a,b,c,ps=p --framework tensorflow";
    Machine::new("a").refuses(
        &format!("{servers} --nnodes 1:2 -- true"),
        &["parameter servers", "--nnodes 2:2"],
    );
    for host in ["a", "c", "p"] {
        let config =
            Machine::new(host).plan(&format!("{servers} --nnodes 2:2 -- true")).var("TF_CONFIG");
        assert_eq!(config.matches(":295").count(), 3, "{config}");
    }
    let refuses = |more: &str, why: &str| {
        Machine::new("b").refuses(&format!("--hosts a,b,c --nnodes 2:3 {more} -- true"), &[why]);
    };
    refuses("--gang off", "does not bring this job's nodes together");
    refuses("--checkpoint out-%{node_rank}", "depends on the node's rank");
    refuses("--prepared --data ./d-%{node_rank}=s3://b/set", "cannot stage it again");
    Machine::new("b").refuses("--leader a --nnodes 2:3 --launcher mpi -- true", &["TRAINIT_TOKEN"]);
}

#[test]
fn preload_takes_modules_or_auto() {
    let preload = |machine: Machine, flag: &str| {
        machine.plan(&format!("{flag} -- true"))["preload"].to_string()
    };
    assert_eq!(
        preload(Machine::new("a"), "--preload torch,a.b --preload Auto"),
        r#"["auto","torch","a.b"]"#
    );
    assert_eq!(preload(Machine::new("a").job("preload: [torch, PIL]"), ""), r#"["torch","PIL"]"#);
    assert_eq!(preload(Machine::new("a").job("preload: auto"), "--preload off"), "null");
    Machine::new("a")
        .refuses("--preload scikit-learn -- true", &["scikit-learn", "as `import` names them"]);
}
