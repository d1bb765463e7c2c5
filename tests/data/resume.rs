//! Downloads that go on after a kill.
