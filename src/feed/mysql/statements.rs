//! Changes that the binlog holds as SQL text. The text is not parsed: any word may name a table.

use std::collections::HashSet;
use std::sync::Arc;

use super::server::Grants;
use crate::feed::{Changes, Commit};
use crate::sql::{Fault, Link, OWN_STATEMENT_MARK, Survey, Table, texts};

/// Through these, a statement can write to tables that it does not name.
const INDIRECT: &str = "
    SELECT event_object_table FROM information_schema.triggers WHERE event_object_schema = ?
    UNION SELECT table_name FROM information_schema.tables WHERE table_schema = ? AND table_type = 'VIEW'
    UNION SELECT routine_name FROM information_schema.routines WHERE routine_schema = ?";

const INERT: &[&str] =
    &["begin", "commit", "rollback", "savepoint", "release", "xa", "grant", "revoke", "flush", ""];
const CHANGING_ROWS: &[&str] =
    &["insert", "update", "delete", "replace", "load", "select", "do", "with", "call", "analyze"];

pub struct Names {
    survey: Arc<Survey>,
    schemas: HashSet<String>,
    /// `None` if this user may not see them all.
    indirect: Option<Vec<String>>,
}

struct Words<'a>(HashSet<&'a str>);

fn is_in_word(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '_' | '$')
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter| !is_in_word(letter)).filter(|word| !word.is_empty())
}

impl Words<'_> {
    /// What is not ASCII may be in any character set, so only the rest of a name is looked for.
    fn mention(&self, name: &str) -> bool {
        words(&name.to_ascii_lowercase()).all(|word| self.0.contains(word))
    }
}

/// The text from its first keyword on. A comment that starts with `!` holds SQL.
fn without_comments(mut text: &str) -> &str {
    loop {
        text = text.trim_start_matches(|it: char| it.is_whitespace() || it == '(');
        let after = |end| text.split_once(end).map_or("", |(_, rest)| rest);
        text = match text.strip_prefix("/*!").or(text.strip_prefix("/*m!")) {
            Some(versioned) => versioned.trim_start_matches(|it: char| it.is_ascii_digit()),
            None if text.starts_with("/*") => after("*/"),
            None if text.starts_with("--") || text.starts_with('#') => after("\n"),
            None => return text,
        };
    }
}

impl Names {
    pub async fn read(link: &mut dyn Link, survey: &Arc<Survey>) -> Result<Names, Fault> {
        let tables = survey.tables.iter().map(|watched| &watched.table).chain(&survey.others);
        let schemas: HashSet<_> = tables.map(|table| table.schema.clone()).collect();
        let (grants, mut indirect) = (Grants::read(link).await?, Vec::new());
        for schema in &schemas {
            indirect.extend(texts::<1>(link, INDIRECT, &[schema.as_str(); 3]).await?.concat());
        }
        let sees =
            |schema: &str| ["TRIGGER", "EXECUTE"].iter().all(|it| grants.has(&[it], Some(schema)));
        let sees_all = schemas.iter().all(|schema| sees(schema));
        Ok(Names { survey: survey.clone(), schemas, indirect: sees_all.then_some(indirect) })
    }

    /// `current` is the statement's default schema.
    pub fn apply(
        &self,
        current: &str,
        original: &str,
        skips_own: bool,
        commit: &Commit,
        changes: &mut Changes,
    ) {
        let text = original.to_ascii_lowercase();
        let mut opening = words(without_comments(&text));
        let (verb, object) =
            (opening.next().unwrap_or_default(), opening.next().unwrap_or_default());
        // Its rows were logged when it was prepared, perhaps before the feed began.
        if (verb, object) == ("xa", "commit") {
            return changes.add_everything(commit, &self.survey);
        }
        // MariaDB's ANALYZE UPDATE does update.
        if INERT.contains(&verb) || verb == "analyze" && object.starts_with("table") {
            return;
        }
        let words = Words(words(&text).collect());
        let is_near =
            |schema: &String| schema.eq_ignore_ascii_case(current) || words.mention(schema);
        if !self.schemas.iter().any(is_near) {
            return;
        }
        let is_named = |table: &Table| is_near(&table.schema) && words.mention(&table.name);
        let named = self.survey.tables.iter().filter(|watched| is_named(&watched.table));
        if CHANGING_ROWS.contains(&verb) {
            let is_indirect = |names: &Vec<String>| names.iter().any(|name| words.mention(name));
            // A query is logged only if a function in it writes.
            if matches!(verb, "select" | "do") || self.indirect.as_ref().is_none_or(is_indirect) {
                changes.add_everything(commit, &self.survey);
            } else if !(skips_own && original.starts_with(&*OWN_STATEMENT_MARK)) {
                named.for_each(|watched| changes.add_table(commit, watched));
            }
            return;
        }
        // `SET STATEMENT ... FOR` can open anything.
        let is_sweeping = verb == "set"
            || words.mention("drop database")
            || words.mention("drop schema")
            || words.mention("replace database");
        if is_sweeping {
            changes.add_everything(commit, &self.survey);
        }
        named.clone().for_each(|watched| changes.add_table(commit, watched));
        let is_definition =
            ["trigger", "view", "function", "rename"].iter().any(|word| words.mention(word))
                || named.count() > 0 && verb != "truncate"
                || self.survey.others.iter().any(|table| is_named(table));
        if is_sweeping || is_definition {
            changes.add_schema_change(commit);
        }
    }
}
