// How the site's search ranks its results. Sphinx alone gives a page the same score for a word in any heading, so the
// page about a topic would be lost among the pages that mention it.
var Scorer = {
  score: ([docname, title, anchor, description, score]) => {
    const query = new URLSearchParams(location.search).get("q").trim().toLowerCase();
    const name = title.toLowerCase();
    if (description) {
      // A config key or a Python name comes first if the query spells it, and is more than a plain word.
      return /[._]/.test(query) && name.endsWith(query) ? score + 100 : score;
    }
    const pageTitle = name.split(" > ")[0];
    const words = query.split(/\W+/).filter((word) => word.length > 2);
    return score + 10 * words.filter((word) => pageTitle.includes(word)).length;
  },

  // Sphinx's default weights, which a scorer must restate.
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
};
