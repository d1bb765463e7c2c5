//! A job file of trainit 0.1.0, and what that planned for it, as `released/make.sh` made them.

use std::fs;

use serde_json::Value;

use crate::machine::Machine;
use crate::support::repo;

/// Fields and variables may be added, but none may go or change.
#[track_caller]
fn assert_holds(now: &Value, then: &Value, at: &str) {
    match (now, then) {
        (Value::Object(_), Value::Object(fields)) => {
            // These are advice for people.
            let kept = fields.iter().filter(|(key, _)| !["origins", "warnings"].contains(&&***key));
            kept.for_each(|(key, field)| assert_holds(&now[key], field, &format!("{at}.{key}")));
        }
        (Value::Array(now), Value::Array(then)) if now.len() == then.len() => {
            now.iter().zip(then).for_each(|(now, then)| assert_holds(now, then, at));
        }
        _ => assert_eq!(now, then, "{at}"),
    }
}

#[test]
fn every_key_of_its_job_file_means_what_it_meant() {
    let read = |name: &str| fs::read(repo("tests/plan/released").join(name)).unwrap();
    let machine = Machine::new("first").job(read("every-key.yaml")).file("token", read("token"));
    let machine = machine.vars("BATCH_SIZE=8 ASYNC_MODE=1");
    for role in ["worker", "ps"] {
        let mut then: Value = serde_json::from_slice(&read(&format!("{role}.json"))).unwrap();
        if role == "ps" {
            // It had none, and now every node uploads.
            then.as_object_mut().unwrap().remove("outputs");
        }
        assert_holds(&machine.plan(&format!("--role {role}")).0, &then, role);
    }
}
