// Who is signed in, and the graphs that they may use.

export const session = { me: null, graphs: [] };

export const graphNamed = (name) => session.graphs.find((graph) => graph.name === name);
