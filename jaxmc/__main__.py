from jaxmc._cli import main

raise SystemExit(main())
