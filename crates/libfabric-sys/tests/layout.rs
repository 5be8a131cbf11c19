//! The bindings assert their own sizes and offsets as they compile. This holds the C headers to the same numbers.

use std::io::Write;
use std::process::{Command, Stdio};

/// Turns each `["Offset of field: a::b"][… - 8usize]` and `["Size of a"][… - 8usize]` into a C assertion.
fn assertions(bindings: &str) -> Vec<String> {
    let assertion = |check: &str| {
        let (subject, rest) = check.split_once('"')?;
        let number: usize = rest.split_once("usize]")?.0.split_whitespace().last()?.parse().ok()?;
        let condition = if let Some(path) = subject.strip_prefix("Offset of field: ") {
            let (name, field) = path.split_once("::")?;
            format!("offsetof(struct {name}, {}) == {number}", field.trim_end_matches('_'))
        } else {
            format!("SIZE_MATCHES(struct {}, {number})", subject.strip_prefix("Size of ")?)
        };
        Some(format!("_Static_assert({condition}, \"{subject}\");"))
    };
    // C has no name for an anonymous union.
    bindings.split("[\"").filter_map(assertion).filter(|assertion| !assertion.contains("__bindgen")).collect()
}

fn compile(assertions: &[String]) -> std::io::Result<std::process::Output> {
    // Later headers append fields, which a caller of API 1.17 never sees.
    let prelude = "#include <stddef.h>
        #define SIZE_MATCHES(type, size) (FI_MAJOR_VERSION == 1 && FI_MINOR_VERSION == 17 ? sizeof(type) == size : sizeof(type) >= size)";
    let mut cc = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    if let Some(mut input) = cc.stdin.take() {
        writeln!(input, "{}\n{prelude}\n{}", include_str!("../headers.h"), assertions.join("\n"))?;
    }
    cc.wait_with_output()
}

#[test]
fn layouts_match_the_c_headers() {
    let assertions = assertions(include_str!("../src/bindings.rs"));
    assert!(assertions.len() > 250, "only {} layout checks were found", assertions.len());
    let output = compile(&assertions).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn a_wrong_offset_is_caught() {
    let wrong = assertions(r#"["Offset of field: fi_info::caps"][offset_of!(fi_info, caps) - 16usize];"#);
    let output = compile(&wrong).unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("Offset of field: fi_info::caps"));
}
