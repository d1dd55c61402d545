"""The objectives FO, FOCE, FOCEI and Laplace, which replace each subject's conditional density by a normal one."""
