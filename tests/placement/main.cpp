// Plans and places models as a user would, for tests that compare the results with Python's.

#include "tests/placement/plans.h"

int main(int, char** argv) { muster::test::print_plans(argv[2]); }
