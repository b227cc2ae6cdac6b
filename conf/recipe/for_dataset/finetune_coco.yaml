# @package _global_
group_of: ignore # crowd regions are not objects
