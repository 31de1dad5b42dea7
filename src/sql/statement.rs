//! SQL text with typed holes. Values are always bound, never spliced in.

use std::sync::{Arc, OnceLock};

use super::Fault;
use super::dialect::Dialect;
use super::link::{Link, Param, RowSink};
use super::template::Template;
use crate::route::{Cell, Column};

#[derive(Clone)]
pub struct Statement {
    pub dialect: Dialect,
    /// The values that the statement is run with. It need not use them all.
    pub inputs: Vec<Column>,
    /// The text before each hole, and the input that fills it.
    holes: Vec<(String, usize)>,
    tail: String,
    /// The input behind each parameter. Where markers are numbered, an input is bound once.
    bound: Vec<usize>,
    sql: OnceLock<Arc<str>>,
}

impl Statement {
    pub fn new(dialect: Dialect, inputs: Vec<Column>) -> Statement {
        let (holes, tail, bound, sql) = Default::default();
        Statement { dialect, inputs, holes, tail, bound, sql }
    }

    pub fn text(mut self, text: &str) -> Statement {
        self.tail += text;
        self.sql.take();
        self
    }

    pub fn hole(mut self, input: usize) -> Statement {
        if self.dialect == Dialect::MySql || !self.bound.contains(&input) {
            self.bound.push(input);
        }
        self.holes.push((std::mem::take(&mut self.tail), input));
        self.text("")
    }

    /// Appends `column = value` for each of `inputs`, joined by `separator`.
    pub fn equations(self, inputs: std::ops::Range<usize>, separator: &str) -> Statement {
        inputs.clone().fold(self, |statement, input| {
            let lead = if input == inputs.start { "" } else { separator };
            let column = statement.dialect.quote(&statement.inputs[input].name);
            statement.text(&format!("{lead}{column} = ")).hole(input)
        })
    }

    /// Appends `template`, each of whose placeholders names an input.
    pub fn template(mut self, template: &Template) -> Statement {
        let mut copied = 0;
        for (name, span) in template.holes() {
            let input = self.inputs.iter().position(|input| input.name == name);
            self = self.text(&template.text[copied..span.start]);
            (self, copied) = (self.hole(input.expect("placeholders were checked")), span.end);
        }
        self.text(&template.text[copied..])
    }

    /// For each parameter, the index of its input.
    pub fn bound(&self) -> &[usize] {
        &self.bound
    }

    /// The text, as it stands after `copies_before` others of itself.
    pub fn render(&self, copies_before: usize) -> String {
        let mut sql = String::new();
        for (text, input) in &self.holes {
            let position = self.bound.iter().position(|bound| bound == input).unwrap_or_default();
            let marker = self.dialect.marker(copies_before * self.bound.len() + position + 1);
            sql += text;
            sql += &self.dialect.input(&self.inputs[*input], &marker);
        }
        sql + &self.tail
    }

    pub fn sql(&self) -> Arc<str> {
        self.sql.get_or_init(|| self.render(0).into()).clone()
    }

    /// `values` has a cell for each input, at least up to the last that is used.
    pub fn bind(&self, values: &[Cell]) -> Result<Vec<Param>, String> {
        let bind = |&input: &usize| self.dialect.bind(&self.inputs[input], &values[input]);
        self.bound.iter().map(bind).collect()
    }

    pub async fn run(
        &self,
        link: &mut dyn Link,
        values: &[Cell],
        each: RowSink<'_>,
    ) -> Result<u64, Fault> {
        link.query(self.sql(), self.bind(values).map_err(Fault::misfit)?, each).await
    }

    pub async fn verify(&self, link: &mut dyn Link) -> Result<(), Fault> {
        link.verify(&self.sql(), self.bound.len()).await
    }
}
