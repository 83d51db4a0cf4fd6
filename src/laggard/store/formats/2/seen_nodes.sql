-- Every node in `placements` or `node_log`, which only grow.
CREATE TABLE seen_nodes AS
SELECT node FROM placements WHERE node != '' UNION SELECT node FROM node_log WHERE node != '';
